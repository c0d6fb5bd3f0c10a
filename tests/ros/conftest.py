"""These tests start DDS, so only `make test-ros` collects them."""

import os

collect_ignore_glob = [] if os.environ.get("SAFE_AGENT_ISOLATED") else ["*"]
