"""When a worker sends its optimizers' state to the server: at its end, and before that seldom."""

from typing import Any

from sparktrain.framework.training import Trainer
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import LocalState, Refusal

SELDOM = 16  # Between two states lie at least this many rounds, and this many times a state's bytes.


class StateSender:
    def __init__(self, client: Client, caller: dict[str, Any], trainer: Trainer, servers: int) -> None:
        self._servers = servers  # The whole state goes to the driver's, which has only its share of the pushes.
        self._client, self._caller, self._trainer = client, caller, trainer
        self._steps = self._rounds = self._bytes = 0
        self.is_sound = False  # The worker's last round was applied.

    def pushed(self, steps: int, size: int) -> None:
        """The weights that come back are as large as the push, whose `size` is in bytes."""
        self._steps, self._rounds, self.is_sound = self._steps + steps, self._rounds + 1, True
        self._bytes += 2 * size // self._servers
        if self._rounds >= SELDOM and self._bytes >= SELDOM * self._trainer.state_bytes:
            self.send(final=False)

    def send(self, *, final: bool) -> None:
        self._rounds = self._bytes = 0
        if not (self.is_sound and (state := self._trainer.read_state(final=final))):
            return
        try:
            self._client.send_state(LocalState(**self._caller, steps=self._steps, final=final), state)
        except Refusal as refusal:  # A state that has overflowed is left out of the mean.
            if refusal.code not in ("not_finite", "run_closed"):
                raise
