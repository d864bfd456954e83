"""A review table of old rows that may belong to a new class."""

from pathlib import Path

from ..analysis.audit import audit_labels
from ..data.files import FileData
from ..data.reviews import AUDIT_COLUMNS
from ..data.tables import create_table, write_rows
from ..errors import ExtendError, listing
from ..model.storage import replacing_file
from ..modules.add_classes import AddClasses
from ..tasks import task_named
from .job import Job

SHOWN_CHARACTERS = 2000


def audit(job: Job, new_class: str | None = None, top: int = 500, table: Path | None = None) -> None:
    """Ranks the old-class rows of train, val and test by how likely they are to be of a new class.

    Args:
        new_class: The class to look for, if the config adds several. Its rows in train are the known examples.
        top: How many rows to write.
        table: The file to create; by default audit.csv in the job's folder.
    """
    module = job.untrained()
    data = job.datamodule
    table = table or job.output / "audit.csv"
    if not isinstance(module, AddClasses) or not isinstance(data, FileData) or not task_named(module.task).competes:
        raise ExtendError("audit needs a config with a multiclass AddClasses, and a TextTable or an ImageFolder.")
    if table.exists():
        raise ExtendError(f"{str(table)!r} exists and may hold a review. Move it, or give another --table.")
    if top < 1:
        raise ExtendError(f"--top {top} would write no rows. Give 1 or more.")
    new = list(module.new_classes)
    if new_class is None and len(new) == 1:
        new_class = new[0]
    if new_class is None or new_class not in new:
        raise ExtendError(f"Set --new_class to one of {listing(new)}.")

    data.attach(module)
    first_new = len(data.classes().names) - len(new)
    known = [example for example in data.labelled("train") if example[1] == first_new + new.index(new_class)]
    if not known:
        raise ExtendError(f"No row of train is labelled {new_class!r}. Add a few known examples; 15 is a good start.")
    # A mislabelled val or test row distorts the budget and the gate, so those are audited too.
    data.require_own_ids()
    splits = [split for split in ("train", "val", "test") if data.sources[split]]
    rows = {row.id: (row, label) for split in splits for row, label in data.labelled(split)}
    history = data.ordered([(row, label) for row, label in rows.values() if label in range(first_new)])
    if not history:
        raise ExtendError("The data hold no row of an old class. Add the labelled history to train.")

    base = module.original.to(job.device())
    scores = audit_labels(base, data.loader(history), data.loader(known), io=module.io).scores.tolist()
    ranked = sorted(zip(scores, (row for row, _ in history), strict=True), key=lambda pair: -pair[0])[:top]
    with replacing_file(table) as draft, create_table(draft, AUDIT_COLUMNS) as file:
        for score, row in ranked:
            shown = "\n".join(text[:SHOWN_CHARACTERS] for text in (row.content, row.pair) if text)
            write_rows(file, [[row.id, round(score, 4), row.labels[0], "", shown, row.checksum]])
    tested = {row.id for row in data.rows("test")} if data.sources["test"] else set()
    print(
        f"Wrote {table}: the {len(ranked):,} of {len(history):,} old rows most like the {len(known):,} known ones.\n"
        f"From the top, type {new_class!r} under corrected_label where it is right; stop when such rows run out.\n"
        f"Then set the data's corrections to that file."
    )
    if count := sum(row.id in tested for _, row in ranked):
        print(f"The table holds {count:,} rows of test. Correcting those changes what compare measures.")
