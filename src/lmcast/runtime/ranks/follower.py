"""A rank that the first has started: `follower BUNDLE LOADING`, with the second as JSON."""

import json
import sys
from pathlib import Path

from lmcast.runtime.ranks import open_ranks
from lmcast.runtime.ranks.team import Team
from lmcast.runtime.sessions import Opening

if __name__ == "__main__":
    opening = Opening(**json.loads(sys.argv[2]))
    open_ranks(Team.spawned(), Path(sys.argv[1]), opening.threads, opening.open)
