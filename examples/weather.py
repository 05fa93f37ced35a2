"""Rolling statistics over hourly temperatures: python examples/weather.py [FILE.csv]

The file must have `date` and `temperature` columns. The default is a month of synthetic data.
"""

import asyncio
import datetime
import math
import sys

import numpy as np

import aiopipe as ap


def make_synthetic_row(hour):
    date = datetime.datetime(2020, 1, 1) + datetime.timedelta(hours=hour)
    return {
        "date": date.isoformat(),
        "temperature": hour / 100 - 4 * math.cos(hour / 24 * math.tau),
    }


def summarize_week(week):
    temperatures = np.asarray(week["temperature"])
    return week["date"][0], temperatures.mean(), temperatures.min(), temperatures.max()


def flag_record_high(max_mean, summary):
    mean = summary[1]
    return max(max_mean, mean), (*summary, mean > max_mean)


async def main(rows):
    weeks = (
        rows.map(lambda row: {"date": row["date"], "temperature": float(row["temperature"])})
        .window(7 * 24, shift=24, drop_remainder=True)
        .map(summarize_week)
        .scan(-math.inf, flag_record_high)
    )
    print("week from     mean    low   high")
    async for date, mean, low, high, is_record in weeks:
        suffix = "  warmest so far" if is_record else ""
        print(f"{date[:10]}  {mean:6.1f} {low:6.1f} {high:6.1f}{suffix}")


if __name__ == "__main__":
    asyncio.run(
        main(
            ap.read_csv(sys.argv[1]) if sys.argv[1:] else ap.range(31 * 24).map(make_synthetic_row)
        )
    )
