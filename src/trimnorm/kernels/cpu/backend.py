from trimnorm.kernels.reference import REFERENCE as BACKEND
