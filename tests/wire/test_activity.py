from asyncluster._wire import activity
from asyncluster._wire.activity import ERRORS, MAX_METHODS, OTHER_METHODS, Activity, Details, read_details


def test_details_have_each_method_that_was_called_and_both_ends_of_a_long_failure(tmp_path):
    path = str(tmp_path / "page")
    assert read_details(path) == Details()
    page = Activity(path)
    assert read_details(path) == Details()
    page.row_of("never called")
    page.count(page.row_of("é" * 200), 2, 0.5)
    for number in range(100):
        page.count(row := page.row_of(f"method_{number}"), 1, 0.25)
        page.cells[row + ERRORS] += 1
    page.note_failure("Traceback" + "ü" * 10_000 + "ValueError")
    methods, failure, failed_at = read_details(path)
    assert methods[:2] == (("é" * 52, 2, 0, 0.5), ("method_0", 1, 1, 0.25))
    assert len(methods) < MAX_METHODS and methods[-1].name == OTHER_METHODS
    assert sum(each.calls for each in methods) == activity.read(path).calls == 102
    assert (
        failure.startswith("Traceback")
        and "[...]" in failure
        and failure.endswith("ValueError")
        and failed_at
    )
    page.note_failure("short")
    assert read_details(path).failure == "short"
