import pytest

from stoker.errors import InputError
from stoker.inputs.dates import is_date, read_dates


def read(*cells, order=None):
    return [str(date) for date in read_dates(cells, lambda index: f"a.csv, line {index + 2}", order)]


@pytest.mark.parametrize(
    "cell",
    [
        *"2021-03-14 2021/3/14 14.03.2021 3/14/2021 14/03/2021 20210314 14-Mar-2021 14MAR2021 44269".split(),
        *("Mar 14, 2021", "Sunday, 14th March 2021", "2021年3月14日", "1615680000", "1615680000000"),
        *("2021-03-14 00:00:00+09:00", "2021-03-14T21:00:00.000Z", "3/14/2021 4:00 PM", "3/14/21"),
    ],
)
def test_a_day_is_read_however_it_is_written(cell):
    assert read(cell) == ["2021-03-14"]


def test_the_whole_column_settles_the_order():
    assert read("03/04/2021", "13/04/2021") == ["2021-04-03", "2021-04-13"]
    assert read("03/04/2021", "03/14/2021") == ["2021-03-04", "2021-03-14"]
    assert read("30/03/21", "31/03/21", "01/04/21") == ["2021-03-30", "2021-03-31", "2021-04-01"]
    with pytest.raises(
        InputError, match=r"line 2: .* 3 April 2021 or 4 March 2021. Pass --date-order dmy or mdy"
    ):
        read("03/04/2021", "03/05/2021")
    assert read("03/04/2021", order="mdy") == ["2021-03-04"]


def test_times_within_a_day_are_kept_apart_over_a_change_of_clocks():
    found = read("2021-11-07 01:00-04:00", "2021-11-07 01:30-04:00", "2021-11-07 01:30-05:00")
    assert found == ["2021-11-07T05:00:00", "2021-11-07T05:30:00", "2021-11-07T06:30:00"]


@pytest.mark.parametrize("cell", ["2021-02-30", "soon", "", "12.5", "2021-03-14 25:00"])
def test_what_is_no_date_is_an_error_with_its_line(cell):
    assert not is_date(cell)
    with pytest.raises(InputError, match="line 3"):
        read("2021-03-14", cell)
