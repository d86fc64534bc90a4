"""From a path to a manifest. Every guess is made here, with its evidence and the flag that overrules it."""
