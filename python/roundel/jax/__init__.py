"""Roundel for JAX: differentiable collectives on pytrees, and gradient averaging for Optax."""

from roundel._core.objects import *
from roundel.basics import *
from roundel.errors import *
from roundel.jax.collectives import *
from roundel.jax.functions import *  # Replaces `shutdown` and `remove_process_set`.
from roundel.jax.optimizer import *
