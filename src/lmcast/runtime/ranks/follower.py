"""A rank that the first has started: `follower PROCESS BUNDLE OPENING`, with the last as JSON."""

import json
import sys
from pathlib import Path

from lmcast.runtime.ranks import open_ranks
from lmcast.runtime.ranks.launcher import end_with
from lmcast.runtime.ranks.team import Team
from lmcast.runtime.sessions import Opening

if __name__ == "__main__":
    end_with(int(sys.argv[1]))
    opening = Opening(**json.loads(sys.argv[3]))
    open_ranks(Team.spawned(), Path(sys.argv[2]), opening.threads, opening.open)
