"""Runs code in a new interpreter."""

import os
import subprocess
import sys
import textwrap


def python(*parts, **variables):
    code, environment = "\n".join(map(textwrap.dedent, parts)), os.environ | {"SEGRED_NUM_THREADS": "3"} | variables
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout
