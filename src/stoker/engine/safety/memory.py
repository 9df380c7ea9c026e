"""Going on with smaller micro-batches when a step runs out of memory."""

from stoker.engine.data.batches import Assembler, RankBatch
from stoker.engine.run import Run
from stoker.errors import StokerError


def halve_micro_batch(run: Run, assembler: Assembler, task: str, batch: RankBatch, index: int) -> None:
    """Halve the micro-batch for the rest of the stage, or raise if that is not possible."""
    rows = max(micro.rows for micro in batch.micro_batches)
    where = f'Out of memory in step {index + 1} of stage "{run.stage.name}"'
    if not assembler.tasks[task].splits_into_micro_batches:
        raise StokerError(
            f"{where}, whose task cannot be split. Start a new run with a smaller batch_size. If BatchNorm "
            "is the reason and may see parts of a batch, resume with a micro_batch, or start a new run with "
            "Task(split=True)."
        )
    if rows <= (3 if assembler.coupled else 1):  # under BatchNorm, no half may be one row
        few = "one row" if rows == 1 else f"{rows} rows"
        raise StokerError(f"{where}, with {few} at a time. Shorten the rows, or shard.")
    if run.ranks.count > 1:
        raise StokerError(
            f"{where}, with {rows} rows in a micro-batch. Start the run again with "
            f"micro_batch={rows // 2} (--micro-batch {rows // 2}); it resumes from its last checkpoint."
        )
    half = run.state.stage.micro_batch = (rows + 1) // 2
    message = f"{where}. Going on with micro-batches of {half} rows."
    run.events.warn(message, "out_of_memory", step=index + 1, micro_batch=half)
