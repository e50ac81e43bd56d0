"""What a push of vectors does to a run's state."""

from __future__ import annotations

from sparktrain.protocol.messages import Refusal, RowPush
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.decisions import NO_PARTS, Parts
from sparktrain.state.run import RunState


def apply(state: RunState, push: RowPush, tensors: Tensors, parts: Parts = NO_PARTS) -> None:
    """Apply it whole, once. `tensors` have passed `Tables.check_push`, and are overwritten."""
    record = state.ledger.identify(push)
    progress = record.progress
    if 1 <= push.seq <= progress.row_seq:
        state.tables.pushes["duplicate"] += 1
        return
    state.check_next(push, progress.row_seq)
    try:
        clips = state.tables.push(push, tensors, [report.tables for report in parts.accepted()])
    except Refusal as refusal:
        if refusal.code == "tables_full":  # To train on without some of the vectors would be silently wrong.
            state.give_up(refusal.code, str(refusal))
        raise
    state.decisions.add("add_vectors", upload=parts.upload, clips=clips)
    progress.row_seq, record.failed = push.seq, None
    progress.row_epoch, progress.row_offset = push.position or (progress.row_epoch, progress.row_offset)
    state.ledger.saw(push.worker, record, state.clock())
    if (clip := min(clips.values(), default=1)) < 1:
        state.note("clipped", push.worker, f"its vectors were scaled by {clip:.2g}: far larger than recent ones")


def reject(state: RunState, worker: str | None, refusal: Refusal) -> None:
    state.tables.pushes["rejected"] += 1
    state.observer.refused(refusal)
    state.note(refusal.code, worker, f"its push of vectors was refused: {refusal}", refusal.tensor)
