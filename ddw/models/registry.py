"""The kinds of model, by the name that their cards give."""

from ddw.models.adapted import AdaptedModel
from ddw.models.general import GeneralModel
from ddw.models.matched import MatchedModel
from ddw.models.model import Model, ModelCard
from ddw.models.paper import PaperModel
from ddw.models.tuned import TunedModel

MODELS: dict[str, type[Model]] = {
    "adapted": AdaptedModel,
    "general": GeneralModel,
    "matched": MatchedModel,
    "paper": PaperModel,
    "tuned": TunedModel,
}


def new_model(card: ModelCard) -> Model:
    """With random weights."""
    return MODELS[card.recipe](card)
