"""Training that survives the loss of ranks and changes of hosts. See docs/elastic.md.

This is the part that needs no framework.
"""

from roundel.elastic._run import run
from roundel.elastic._state import ObjectState, State

__all__ = ["ObjectState", "State", "run"]
