"""`forecast` beside its baselines: trained once, in a backtest with yearly refits, and started from a panel.

DATA holds sp500_20_stocks.csv.gz and sp500_index_close.csv.gz, which skfolio ships; sp500_index_ohlcv.csv.gz,
nasdaq_index_ohlcv.csv.gz and wti_spot.csv.gz, which arch ships; and Lai et al.'s exchange_rate.txt.gz.
"""

import resource
import sys
from pathlib import Path

import pandas

import stoker
from benchmarks.reporting import chosen_jobs, print_table, read_summary, run_stoker

# The file, and the first rows of its validation and its test.
SETS = {
    "stocks": ("sp500_20_stocks.csv.gz", "2015-01-01", "2018-01-01"),
    "index": ("sp500_index_close.csv.gz", "2015-01-01", "2018-01-01"),
    "sp500": ("sp500_index_ohlcv.csv.gz", "2011-01-01", "2014-01-01"),
    "nasdaq": ("nasdaq_index_ohlcv.csv.gz", "2011-01-01", "2014-01-01"),
    "oil": ("wti_spot.csv.gz", "2011-01-01", "2014-01-01"),
    "exchange-rates": ("exchange_rate.txt.gz", "5322", "6072"),
}
FEW = {"AAPL": 0.4, "MSFT": 0.3, "JPM": 0.3}


def run(*arguments: object, out: Path) -> Path:
    def seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = seconds()
    measured = run_stoker(*arguments, "--out", out, cache=out.parent / "cache")
    print(
        f"## {out}: {seconds() - before:.0f} CPU-seconds, {measured.cost[1]}\n\n{measured.output}", flush=True
    )
    return out


def trained(name: str, data: Path, out: Path, *flags: object) -> Path:
    file, val, test = SETS[name]
    return run("train", "forecast", data / file, "--val-from", val, "--test-from", test, *flags, out=out)


def row_of(name: str, out: Path) -> list[str]:
    """The last four figures are of the next return of the one asset, or of the equal-weight portfolio."""
    summary = read_summary(out)
    own, tables = summary["metrics"], summary["tables"]
    best = min(summary["baselines"], key=lambda baseline: summary["baselines"][baseline]["pinball"])
    tests = next(
        tables[title] for title in ("portfolio", "equal-weight portfolio", "asset") if title in tables
    )["model"]
    tests = tests | tables.get("its expected shortfall", {}).get("model", {})
    return [
        *(
            name,
            f"{own['nll']:.4f}",
            f"{own['pinball']:.4f}",
            f"{summary['baselines'][best]['pinball']:.4f} ({best})",
        ),
        *(f"{rows['breach_1%_rate']:.2%}" for rows in (tables["step 1"]["model"], tests)),
        *(f"{tests[key]:.2f}" for key in ("kupiec_p", "kupiec_5%_p", "es_p")),
    ]


def few_assets(model: Path, data: Path, folder: Path) -> list[str]:
    """One portfolio, from a file of its three assets and from one of six."""
    prices = pandas.read_csv(data / SETS["stocks"][0], index_col=0)
    for assets in ([*FEW], [*FEW, "XOM", "KO", "PFE"]):
        risk = stoker.load(model).predict(prices[assets], weights=FEW)[0]["var"]["0.01"]
        print(f"The 1% value at risk of {FEW}, from a file of {len(assets)} assets: {risk:.3f}\n")
    prices[[*FEW]].to_csv(path := folder / "few.csv")
    flags = [
        "--since",
        SETS["stocks"][2],
        "--weights",
        *(f"{asset}={weight}" for asset, weight in FEW.items()),
    ]
    return row_of("three stocks, backtest", run("backtest", model, path, *flags, out=folder / "few"))


def from_the_stocks(data: Path, folder: Path) -> list[list[str]]:
    """The panel ends before any of these validations begins."""
    pandas.read_csv(data / SETS["stocks"][0], index_col=0)[:"2010-12-31"].to_csv(
        path := folder / "stocks.csv"
    )
    parent = run("train", "forecast", path, "--val-from", "2008-01-01", out=folder / "stocks")
    return [
        row_of(f"{name}, --init", trained(name, data, folder / name, "--init", parent))
        for name in ("index", "sp500")
    ]


def main() -> None:
    table = []
    for name, data, folder in chosen_jobs(__doc__, [*SETS, "init"]):
        print(name, file=sys.stderr)
        if name == "init":
            table += from_the_stocks(data, folder)
            continue
        (file, _, test), model = SETS[name], trained(name, data, folder / "run")
        flags = ["--since", test, "--portfolios", 10 * (name == "stocks")]
        walked = run("backtest", model, data / file, *flags, out=folder / "backtest")
        table += [row_of(name, model), row_of(f"{name}, backtest", walked)]
        if name == "stocks":
            table.append(few_assets(model, data, folder))
    header = ["Data", "NLL", "Pinball", "Best baseline's", "1% breaches", "Series' 1% breaches"]
    print_table([*header, "Kupiec's p at 1%", "At 5%", "Shortfall's p"], table)


if __name__ == "__main__":
    main()
