"""Recognises the calls that the kernels can run, however they were written.

Each reader has the signature of the PyTorch functions it stands for, so Python binds the arguments as they would. A
reader accepts nothing that PyTorch would refuse, since a deferred call could raise its error only too late.
"""

from fulltilt.engine.lazy.readers import copies, norms, pointwise, pools, products

_SPELLINGS = [*products.SPELLINGS, *norms.SPELLINGS, *pools.SPELLINGS, *pointwise.SPELLINGS, *copies.SPELLINGS]
READERS = {func: reader for reader, funcs in _SPELLINGS for func in funcs}
