"""One side of one work. Usage: python -m benchmarks.worker WORK JOB_AS_JSON"""

import json
import sys

from .measure import Job
from .works import WORKS

if __name__ == "__main__":
    print(json.dumps(WORKS[sys.argv[1]].run(Job(**json.loads(sys.argv[2])))))
