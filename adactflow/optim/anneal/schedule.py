"""The plateau schedule. A round is the run of minibatch steps between two validations."""

import math
from typing import NamedTuple, Self

# A round has this fraction of the steps so far, and at least the second fraction of `max_steps`.
ROUND_GROWTH = 0.1
MIN_ROUND_FRACTION = 1 / 60
# A round that improves the held-out loss by less is a plateau, and decays the learning rate.
MIN_RELATIVE_IMPROVEMENT = 0.001
LR_DECAY = 0.5
MAX_ROUNDS_WITHOUT_IMPROVEMENT = 4
# A plateau within these steps indicates overfitting, so it multiplies the penalty instead.
EARLY_STEP_COUNT = 200
PENALTY_BOOST = 3.0
MAX_PENALTY_BOOSTS = 3
# On a larger table, improvement is too slow to show in one round. So plateaus count only after
# these epochs, or half of `max_steps`.
LARGE_TABLE_ROWS = 50_000
LARGE_TABLE_MIN_EPOCHS = 10
# The dropout for targets that the inputs do not explain at all. It decreases with more rows, whose
# detail it would blur, and with more outputs, which leave no spare hidden units.
MAX_DROPOUT = 0.3
MAX_ROWS_AT_FULL_DROPOUT = 10_000
MAX_OUTPUTS_AT_FULL_DROPOUT = 10
# Above this, the penalty is inversely proportional to the square root of the row count.
MAX_ROWS_AT_FULL_PENALTY = 500


class RoundSettings(NamedTuple):
    steps: range  # counted from 1, over all rounds
    batch_size: int
    lr_multiplier: float
    penalty_multiplier: float
    dropout: float


class PlateauSchedule(NamedTuple):
    """The state of the schedule. Checkpoints store it as a tuple, so the field order is fixed."""

    row_count: int
    member_count: int
    baseline_loss: float  # of the best constant prediction
    output_count: int = 1
    best_loss: float = math.inf
    step_count: int = 0
    lr_multiplier: float = 1.0
    rounds_without_improvement: int = 0
    boost_count: int = 0

    @property
    def max_steps(self) -> int:
        return max(1500, round(40 * self.row_count**0.5 / self.member_count))

    @property
    def is_finished(self) -> bool:
        has_converged = self.rounds_without_improvement >= MAX_ROUNDS_WITHOUT_IMPROVEMENT
        return has_converged or self.step_count >= self.max_steps

    def plan_round(self) -> RoundSettings:
        length = round(max(ROUND_GROWTH * self.step_count, MIN_ROUND_FRACTION * self.max_steps))
        steps = range(self.step_count + 1, min(self.step_count + length, self.max_steps) + 1)
        batch_doublings = max(round(math.log2(self.row_count / 1000) / 3), 0)
        batch_size = min(128 * 2**batch_doublings, self.row_count)
        # Even with no plateau, the rate decays linearly to 0 over the second half of `max_steps`.
        lr_multiplier = min(self.lr_multiplier, 2 - (self.step_count + steps[-1]) / self.max_steps)
        # Regularisation helps on noisy targets, and harms on nearly noiseless ones.
        noise = self.estimate_noise_fraction()
        # A run that keeps improving was not overfitting, so its boosts decay.
        boost_decay = min(EARLY_STEP_COUNT / steps.start, 1) ** 2
        boost = max(PENALTY_BOOST**self.boost_count * boost_decay, 1)
        penalty = boost * (2000 * noise / max(self.row_count, MAX_ROWS_AT_FULL_PENALTY)) ** 0.5
        row_scale = min(MAX_ROWS_AT_FULL_DROPOUT / self.row_count, 1)
        output_scale = min(MAX_OUTPUTS_AT_FULL_DROPOUT / self.output_count, 1)
        dropout = MAX_DROPOUT * noise * (row_scale * output_scale)
        return RoundSettings(steps, batch_size, lr_multiplier, penalty, dropout)

    def record_round(self, settings: RoundSettings, held_out_loss: float) -> Self:
        """Return the schedule after a round with `settings` that ended at `held_out_loss`."""
        step_count = settings.steps[-1]
        updated = self._replace(step_count=step_count, best_loss=min(self.best_loss, held_out_loss))
        if held_out_loss < (1 - MIN_RELATIVE_IMPROVEMENT) * self.best_loss:
            return updated._replace(rounds_without_improvement=0)
        if step_count <= EARLY_STEP_COUNT and self.boost_count < MAX_PENALTY_BOOSTS:
            return updated._replace(boost_count=self.boost_count + 1)
        min_steps = LARGE_TABLE_MIN_EPOCHS * self.row_count / settings.batch_size
        if self.row_count > LARGE_TABLE_ROWS and step_count < min(min_steps, self.max_steps / 2):
            return updated
        return updated._replace(
            rounds_without_improvement=self.rounds_without_improvement + 1,
            lr_multiplier=LR_DECAY * self.lr_multiplier,
        )

    def estimate_noise_fraction(self) -> float:
        """Return the fraction of `baseline_loss` that the model has left unexplained."""
        if self.best_loss == math.inf:
            return 0.5
        fraction = min(max(self.best_loss, 0) / max(self.baseline_loss, 1e-30), 1)
        # Rounded, because training would amplify the last bits, which depend on summation order.
        return float(f"{fraction:.2g}")
