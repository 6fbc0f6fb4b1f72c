import pytest

from fedasr.errors import first_line


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Bad field 'a':\n    expected float, got int", "Bad field 'a': expected float, got int"),
        ("404 (id 7)\n\nRepository Not Found.\nPlease log in.", "404 (id 7) Repository Not Found."),
        ("[Errno 13] Permission denied: 'a'", "Permission denied: 'a'"),
        ("", "ValueError"),
    ],
)
def test_a_librarys_error_keeps_its_cause(message, cause):
    assert first_line(ValueError(message)) == cause
