"""The frozen matmul for Hopper, in Gluon. Only `launcher.py` and `config.py` may be imported on other devices."""
