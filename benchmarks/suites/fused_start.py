"""What a fused model's first calls cost, in a process with an empty kernel cache and in the next.

The calls are a forward and backward pass, and inference at batch 1 and 64. Their time includes
recording the model and compiling the lookups' kernels.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time

import torch

import rowmill as rm
from rowmill.recipes import models

KINDS = ("DeepFM", "DCN", "DLRM", "Linear")


def first_calls(kind):
    compiled, log = [], logging.getLogger("rowmill.kernels")
    log.setLevel(logging.DEBUG)
    log.addFilter(compiled.append)
    fields = [models.Field(f"f{n}", 1000, 16) for n in range(26)]
    model = rm.fuse(getattr(models, kind)(fields, 13, 1))
    numbers, ids = torch.randn(256, 13), torch.randint(1000, (256, 26))
    start = time.perf_counter()
    model(numbers, ids).sum().backward()
    trained = time.perf_counter()
    with torch.no_grad():
        for batch in (1, 64):
            model.eval()(numbers[:batch], ids[:batch])
    seconds = {"training_s": trained - start, "inference_s": time.perf_counter() - trained}
    return seconds | {"kernels_compiled": len(compiled)}


def run():
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as cache:
            for process in ("first", "second"):
                command = [sys.executable, "-m", __name__, kind]
                output = subprocess.check_output(
                    command, env=os.environ | {"ROWMILL_CACHE_DIR": cache}
                )
                yield {"model": kind, "process": process} | json.loads(output)


if __name__ == "__main__":
    print(json.dumps(first_calls(sys.argv[1])))
