import datetime

import numpy as np
import pytest

from stoker.errors import InputError
from stoker.inputs.dates import instant_of, is_date, read_dates


def read(*cells, order=None):
    """The days, each by its own clock."""
    local, _ = read_dates(cells, lambda index: f"a.csv, line {index + 2}", order)
    return [str(moment)[:10] for moment in local.astype("datetime64[s]")]


@pytest.mark.parametrize(
    "cell",
    [
        *"2021-03-14 2021/3/14 14.03.2021 3/14/2021 14/03/2021 20210314 14-Mar-2021 14MAR2021 44269".split(),
        *("Mar 14, 2021", "Sunday, 14th March 2021", "2021年3月14日", "1615680000", "1615680000000"),
        *("2021-03-14 00:00:00+09:00", "2021-03-14T21:00:00.000Z", "3/14/2021 4:00 PM", "3/14/21"),
        *(
            "Sun Mar 14 10:00:00 2021",
            "Sun Mar 14 2021 00:00:00 GMT+0100 (CET)",
            "2021-W10-7",
            "1615680000.0",
        ),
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
    cells = ["2021-11-07 01:00-04:00", "2021-11-07 01:30-04:00", "2021-11-07 01:30-05:00"]
    utc = np.subtract(*read_dates(cells, str)).astype("datetime64[s]")
    assert list(map(str, utc)) == ["2021-11-07T05:00:00", "2021-11-07T05:30:00", "2021-11-07T06:30:00"]


@pytest.mark.parametrize(
    "cell",
    ["2021-03-14T21:30:00Z", "2021-03-15 06:30:00+09:00", "3/14/2021 9:30 PM", "14 Mar 2021 22:30 GMT+01"],
)
def test_one_instant_is_the_same_in_any_spelling_and_zone(cell):
    assert instant_of(cell) == datetime.datetime(2021, 3, 14, 21, 30)


@pytest.mark.parametrize("cell", ["2021Q2", "2021-Q2", "Q2 2021", "2Q21", "2021-04", "2021M04", "April 2021"])
def test_a_quarter_or_a_month_stands_for_its_first_day(cell):
    assert read(cell) == ["2021-04-01"]


def test_a_month_with_two_digits_has_its_year_unless_they_could_be_days():
    assert read("Nov-99", "Dec-99", "Jan-00") == ["1999-11-01", "1999-12-01", "2000-01-01"]
    with pytest.raises(InputError, match="could be a day, or 2010"):
        read("Jan-10", "Jan-11", "Jan-12")
    assert read("Jan-10", "Jan-11", order="mdy") == ["2010-01-01", "2011-01-01"]


def test_a_column_has_one_order_though_each_cell_alone_is_a_date():
    with pytest.raises(InputError, match=r"line 3: .* in the order of those before it"):
        read("13/04/2021", "04/14/2021")


@pytest.mark.parametrize(
    "cell", ["2021-02-30", "soon", "", "12.5", "2021-03-14 25:00", "March", "10:30", "3 m 4 s"]
)
def test_what_is_no_date_is_an_error_with_its_line(cell):
    assert not is_date(cell)
    with pytest.raises(InputError, match="line 3"):
        read("2021-03-14", cell)
