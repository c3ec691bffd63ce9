"""What a fit was made from. `--resume` goes on with a fit that shows no `differences`."""

from pydantic import Field

from ddw.storage.versioned import Stored
from ddw.tomograms.record import MadeFrom, differences


class FitRequest(Stored):
    """Options go by their names, and the entries of a dict as in `adam_params_dict.lr`."""

    given: MadeFrom  # the subtomograms, their tilts, and the options that change the model
    chosen: MadeFrom  # by the fit itself, so a command may state these or leave them out
    unknown: list[str] = Field(default_factory=list)  # of which no record was kept

    @property
    def made_from(self) -> MadeFrom:
        return self.chosen | self.given

    def differences(self, given: MadeFrom) -> list[str]:
        names = differences(self.made_from, self.chosen | given)
        return [name for name in names if name.partition(".")[0] not in self.unknown]
