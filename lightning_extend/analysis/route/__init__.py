"""The one route into a user's model: through its own step where it has one, and else through its forward.

``finding`` tries the ``entries`` in turn. It takes a ``trace`` of one batch, with the ``flow`` of its tensors and the
``pairing`` of its labels. From that, and from further ``trials`` where it is not enough, ``sources`` and ``targets``
learn where the scores and their target are. The resulting ``route`` then reads every batch, by a ``recording`` of the
same step. ``stand_in`` finds a plain old model's place in it.
"""

from .entries import copy_of, plain_model, tensors_of
from .finding import STEPS, find_route, model_in, route_of_old_model
from .loss import OwnLoss
from .recording import Reading, Recording
from .route import Route, Strayed

__all__ = [
    "STEPS",
    "OwnLoss",
    "Reading",
    "Recording",
    "Route",
    "Strayed",
    "copy_of",
    "find_route",
    "model_in",
    "plain_model",
    "route_of_old_model",
    "tensors_of",
]
