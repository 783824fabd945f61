"""The forms in which the native module's `call` takes and returns PyTorch tensors."""

from functools import partial

from roundel._native import Collective, Form, load_torch
from roundel.torch import staging

LIBRARY = load_torch(staging)
_form = partial(Form, library=LIBRARY)

_allreduce = partial(_form, Collective.ALLREDUCE)
ALLREDUCE_IN_PLACE = _allreduce(in_place=True)
ALLREDUCE_ASYNC = _allreduce(blocking=False)
ALLREDUCE_ASYNC_IN_PLACE = _allreduce(in_place=True, blocking=False)
GROUPED_ALLREDUCE = _allreduce(grouped=True)
GROUPED_ALLREDUCE_IN_PLACE = _allreduce(grouped=True, in_place=True)
GROUPED_ALLREDUCE_ASYNC = _allreduce(grouped=True, blocking=False)
GROUPED_ALLREDUCE_ASYNC_IN_PLACE = _allreduce(grouped=True, in_place=True, blocking=False)

_allgather = partial(_form, Collective.ALLGATHER)
ALLGATHER = _allgather()
ALLGATHER_ASYNC = _allgather(blocking=False)
GROUPED_ALLGATHER = _allgather(grouped=True)
GROUPED_ALLGATHER_ASYNC = _allgather(grouped=True, blocking=False)
# In these, ranks that have joined contribute no rows.
ALLGATHER_FROM_ACTIVE = _allgather(skip_joined=True)
GROUPED_ALLGATHER_FROM_ACTIVE = _allgather(grouped=True, skip_joined=True)
GROUPED_ALLGATHER_FROM_ACTIVE_ASYNC = _allgather(grouped=True, skip_joined=True, blocking=False)

_broadcast = partial(_form, Collective.BROADCAST)
BROADCAST = _broadcast()
BROADCAST_IN_PLACE = _broadcast(in_place=True)
BROADCAST_ASYNC = _broadcast(blocking=False)
BROADCAST_ASYNC_IN_PLACE = _broadcast(in_place=True, blocking=False)
GROUPED_BROADCAST_IN_PLACE = _broadcast(grouped=True, in_place=True)

ALLTOALL = _form(Collective.ALLTOALL)
ALLTOALL_ASYNC = _form(Collective.ALLTOALL, blocking=False)

_reducescatter = partial(_form, Collective.REDUCESCATTER)
REDUCESCATTER_ASYNC = _reducescatter(blocking=False)
GROUPED_REDUCESCATTER = _reducescatter(grouped=True)
GROUPED_REDUCESCATTER_ASYNC = _reducescatter(grouped=True, blocking=False)

SEND = _form(Collective.SEND)
SEND_ASYNC = _form(Collective.SEND, blocking=False)
RECEIVE = _form(Collective.RECEIVE, in_place=True)
RECEIVE_ASYNC = _form(Collective.RECEIVE, in_place=True, blocking=False)

OPTIMIZER_STEP = _form(Collective.OPTIMIZER_STEP)
