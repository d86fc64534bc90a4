"""Run in processes of their own by runner.py, and never imported.

All but nvml.py may run in another environment: they keep to Python 3.5 and do not need fulltilt.
"""
