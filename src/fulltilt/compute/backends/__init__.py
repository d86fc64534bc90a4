"""Memory and arithmetic on each kind of device."""
