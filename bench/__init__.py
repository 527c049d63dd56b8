"""Measures segred on the CPU. Run ``python -m bench``."""
