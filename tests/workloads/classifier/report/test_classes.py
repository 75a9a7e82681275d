from builders import make_plan, make_trial, make_variant
from report.samples import AWKWARD, SAMPLES, results_of

from windtunnel.config.outcome import Confusion
from windtunnel.report.blocks import Fold, Gallery, Paragraph, Table
from windtunnel.report.render.style import cell
from windtunnel.workloads.classifier.report.classes import by_class


def blocks_of(results, kind):
    return [block for block in by_class(results) if isinstance(block, kind)]


def study(*matrices, classes=("cat", "dog", "eel"), **fields):
    variant = make_variant("a", **fields)
    trials = [
        make_trial(variant, seed, confusion=Confusion(classes=classes, counts=counts))
        for seed, counts in enumerate(matrices)
    ]
    return results_of(make_plan([variant]), trials)


def test_rows_are_true_classes_averaged_over_the_trials_and_an_absent_class_has_no_recall():
    results = study(({0: 8, 1: 2}, {1: 4}, {}), ({0: 9, 2: 1}, {0: 2, 1: 2}, {}))
    (table,), (gallery,) = blocks_of(results, Table), blocks_of(results, Gallery)
    assert table.rows == [["cat", "10", "85.0%"], ["dog", "4", "75.0%"], ["eel", "0", "–"]]
    (matrix,) = gallery.blocks
    assert (matrix.rows, matrix.columns) == (["cat", "dog"], ["cat", "dog", "eel"])
    assert matrix.shares == [[0.85, 0.1, 0.05], [0.25, 0.75, 0]]
    assert "There is no image of eel." in blocks_of(results, Paragraph)[0].text


def test_a_thousand_classes_show_the_worst_and_fold_the_rest():
    counts = [{label: 50} for label in range(1000)]
    counts[700], counts[20] = {700: 10, 30: 39, 999: 1}, {20: 30, 21: 20}
    results = study(counts, classes=[f"c{label}" for label in range(1000)])
    (table,), (fold,), (gallery,) = (blocks_of(results, kind) for kind in (Table, Fold, Gallery))
    assert (table.rows[:2], len(table.rows)) == ([["c700", "50", "20.0%"], ["c20", "50", "60.0%"]], 12)
    assert len(fold.blocks[0].rows) == 1000
    (matrix,) = gallery.blocks
    assert (matrix.rows[:4], matrix.columns[-1]) == (["c700", "c30", "c20", "c21"], "(988 others)")
    assert matrix.shares[0][:2] == [0.2, 0.78] and {round(sum(row), 9) for row in matrix.shares} == {1}


def test_trials_without_a_matrix_or_for_timing_only_have_no_section():
    assert by_class(SAMPLES["typical"]()) == []
    assert by_class(study(({0: 1}, {1: 1}, {2: 1}), stand_ins=("weights",))) == []


def test_variants_with_other_test_sets_never_share_a_table():
    variants = [make_variant("a"), make_variant("b", {"data.name": "cifar100"})]
    trials = [make_trial(v, confusion=Confusion(classes=("x", "y"), counts=({0: 1}, {1: 1}))) for v in variants]
    results = results_of(make_plan(variants), trials)
    assert [table.columns[2:] for table in blocks_of(results, Table)] == [["Recall, a"], ["Recall, b"]]
    assert [gallery.blocks[0].name for gallery in blocks_of(results, Gallery)] == ["confusion-1", "confusion-2"]


def test_class_names_reach_the_report_as_they_are():
    assert [row[0] for row in blocks_of(SAMPLES["rare_classes"](), Table)[0].rows] == [*AWKWARD, "007"]


def test_a_cell_never_rounds_a_mistake_away():
    shares = (0, 0.001, 0.005, 0.126, 0.995, 0.999, 1)
    assert [cell(share).text for share in shares] == ["", "<1", "<1", "13", ">99", ">99", "100"]
