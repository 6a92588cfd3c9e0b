"""Reading a date as people type it, such as `2025-03-14`, `yesterday`, `3d` or `14 March`."""

import re
from datetime import datetime, timedelta

from concern.errors import InputError

DAY = timedelta(days=1)
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
DAYS_BY_UNIT = {
    "minutes": 1 / 1440,
    "mins": 1 / 1440,
    "hours": 1 / 24,
    "hrs": 1 / 24,
    "days": 1,
    "weeks": 7,
    "months": 30,
    "years": 365,
}
AGE = re.compile(r"(?:last |(?P<count>\d{1,5}(?:\.\d+)?) ?|an? )(?P<unit>[a-z]+)(?: ago)?", re.ASCII)
TIME = re.compile(r"(?:^|(?<=\d)t| )(\d\d?):(\d\d)(?::(\d\d))?$", re.ASCII)
DAY_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%b %Y", "%B %Y")

Period = tuple[datetime, datetime]  # These are the first moment of a period, and the first moment after it.


def parse_period(text: str, now: datetime) -> Period:
    """Return the period that `text` names, in local time like `now`. Raise an InputError if it names none.

    The period is `(start, end)`, and covers the whole day, month or year that is named. An age such as `3d`
    is a single moment, so its start and end are equal.
    """
    words = " ".join(text.lower().replace(",", " ").split())
    try:
        if period := parse_age(words, now) or parse_days(words, now) or parse_time(words, now):
            return period
        moment = datetime.fromisoformat(text).astimezone().replace(tzinfo=None)
        return moment, moment + timedelta(seconds=1)
    except (ValueError, OverflowError):
        raise InputError(
            f"cannot read the date `{text}`; write it as 2025-03-14, '2025-03-14 09:30', '14 March', "
            "yesterday, monday, 3d or '2 hours ago'"
        ) from None


def parse_age(words: str, now: datetime) -> Period | None:
    """Return `(moment, moment)` for a text such as `3d`, `2 hours ago` or `last week`, or None for others."""
    if match := AGE.fullmatch(words):
        for unit, days in DAYS_BY_UNIT.items():
            if unit.startswith(match["unit"]):
                moment = now - float(match["count"] or 1) * days * DAY
                return moment, moment
    return (now, now) if words == "now" else None


def parse_days(words: str, now: datetime) -> Period | None:
    """Return `(start, end)` of the day, month or year that `words` names, or None if it names none.

    A date without a year, such as `14 march` or `monday`, means its most recent occurrence.
    """
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    days_ago = {"today": 0, "yesterday": 1}
    for number, weekday in enumerate(WEEKDAYS):
        days_ago[weekday] = days_ago[weekday[:3]] = (today.weekday() - number) % 7
        days_ago[f"last {weekday}"] = days_ago[weekday] or 7
    if words in days_ago:
        return today - days_ago[words] * DAY, today - (days_ago[words] - 1) * DAY
    if year := parse_with(words, ("%Y",)):
        return year, year.replace(year=year.year + 1)
    for text in (words, f"{words} {now.year}", f"{words} {now.year - 1}"):
        if (month := parse_with(text, MONTH_FORMATS)) and (text == words or month <= now):
            return month, (month + 31 * DAY).replace(day=1)
        if (day := parse_with(text, DAY_FORMATS)) and (text == words or day <= now):
            return day, day + DAY
    return None


def parse_time(words: str, now: datetime) -> Period | None:
    """Return `(start, end)` of the minute or second that a text such as `yesterday 09:30` names, or None.

    A time without a day means today.
    """
    match = TIME.search(words)
    if not (match and (day := parse_days(words[: match.start()] or "today", now))):
        return None
    moment = day[0].replace(hour=int(match[1]), minute=int(match[2]), second=int(match[3] or 0))
    return moment, moment + timedelta(seconds=1 if match[3] else 60)


def parse_with(text: str, formats: tuple[str, ...]) -> datetime | None:
    """Parse `text` with the first of these `strptime` formats that matches, or return None if none does."""
    for date_format in formats:
        try:
            return datetime.strptime(text, date_format)
        except ValueError:
            continue
    return None
