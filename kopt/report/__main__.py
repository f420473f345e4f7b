"""Brings the reports of a running campaign up to date, in a process of their own."""

import os
import sys
from pathlib import Path

from kopt.errors import KoptError, Stopped
from kopt.report import write_reports
from kopt.store.files import writing

if __name__ == "__main__":
    os.nice(10)
    try:
        with writing(out := Path(sys.argv[1])):
            write_reports(out)
    except KoptError as error:
        print(error)
        sys.exit(Stopped.exit_code)
