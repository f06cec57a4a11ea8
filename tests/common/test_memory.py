import os

import torch

from trimnorm.common.memory import peak_bytes

CPU = torch.device("cpu")


def test_the_peak_counts_temporaries_and_not_the_release_of_older_tensors(capfd):
    older = []
    peak_bytes(lambda: older.append(torch.empty(5000)), CPU)
    older.append(torch.empty(7000))

    def work():
        older.clear()
        os.write(2, b"the user's own line\n")
        first = torch.empty(1000)
        torch.empty(300)
        return first, torch.empty(100)

    assert peak_bytes(work, CPU) == 4 * 1300
    assert capfd.readouterr().err == "the user's own line\n"
