"""The options of single training methods."""

import math

from pydantic import Field

from vlgraft.config.section import Section


class Sophia(Section):
    rho: float = Field(0.05, gt=0, description="Higher clips fewer coordinates")
    every_steps: int = Field(10, ge=1, description="Estimate the Hessian's diagonal this often")


class Plateau(Section):
    factor: float = Field(0.5, gt=0, lt=1, description="Multiply the rate by this")
    patience: int = Field(1, ge=0, description="Validations with no gain to let pass first")


class Rank(Section):
    fraction: float = Field(0.5, gt=0, le=1, description="Share of a step's rows to train on")
    portion: int = Field(0, ge=0, description="Which such share: 0 has the highest losses")

    def places(self, pool: int) -> range:
        """Among rows sorted from the highest loss to the lowest."""
        count = math.floor(round(self.fraction * pool, 9))
        return range(pool)[self.portion * count : (self.portion + 1) * count]


class Dro(Section):
    kl_reg: float = Field(1, gt=0, description="Lower puts more weight on the hardest rows")


class PromptLoss(Section):
    selective_weight: float = Field(
        0.4, ge=0, description="Weight of the term that teaches the choice of a soft prompt"
    )
    contrastive_weight: float = Field(
        0.4, ge=0, description="Weight of the term that parts personas"
    )
    noise: float = Field(0, ge=0, description="Deviation of the noise on the selection's target")
