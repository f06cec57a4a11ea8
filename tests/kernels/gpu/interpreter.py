"""Triton's interpreter, in which the GPU kernels run where there is no GPU."""

import importlib.util
import os

import torch


def use_unless_there_is_a_gpu():
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported
    from triton.runtime import interpreter

    # It puts its own operations into `triton.language` again at every call of a device function,
    # which is a third of its time. They stay until the launch ends, so once a module is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_anew(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
