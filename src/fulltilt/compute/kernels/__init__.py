"""`Kernel`: reading a prototype, checking a call against it, and compiling for each kind of device."""
