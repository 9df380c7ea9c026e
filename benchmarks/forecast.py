"""`forecast` on 20 stocks and on the S&P 500 index, beside EWMA-t and GJR-GARCH-t.

DATA holds sp500_20_stocks.csv.gz and sp500_index_close.csv.gz, the two data sets that skfolio ships.
"""

import sys

from benchmarks.reporting import chosen_jobs, print_table, read_summary, run_stoker

FILES = {"stocks": "sp500_20_stocks.csv.gz", "index": "sp500_index_close.csv.gz"}
FLAGS = ["--horizon", 10, "--val-from", "2015-01-01", "--test-from", "2018-01-01", "--budget", "5m"]


def main() -> None:
    table = []
    for name, data, folder in chosen_jobs(__doc__, list(FILES)):
        command = ["train", "forecast", data / FILES[name], *FLAGS, "--out", folder / "run"]
        measured = run_stoker(*command, cache=folder / "cache")
        print(measured.output, file=sys.stderr)
        summary = read_summary(folder / "run")
        first, portfolio = (summary["tables"][title] for title in ("step 1", "equal-weight portfolio"))
        for model, scores in {
            "model": summary["metrics"],
            **summary["variants"],
            **summary["baselines"],
        }.items():
            figures = [f"{scores[key]:.4f}" if key in scores else "" for key in summary["metrics"]]
            rates = [(first, "breach_1%_rate"), (first, "90%_coverage"), (portfolio, "breach_1%_rate")]
            figures += [f"{rows[model][key]:.2%}" if model in rows else "" for rows, key in rates]
            table.append([name, model, *figures, *(measured.cost if model == "model" else ["", ""])])
    header = ["Data", "Model", "NLL", "CRPS", "Pinball", "Energy", "1% breaches", "90% coverage"]
    print_table([*header, "Portfolio 1% breaches", "Time", "Peak memory"], table)


if __name__ == "__main__":
    main()
