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

    A day lasts until midnight, and a month until the next. An age such as `3d` is a single moment.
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
    """Return the moment that `3d`, `2 hours ago` or `last week` names, or None for any other text."""
    if match := AGE.fullmatch(words):
        for unit, days in DAYS_BY_UNIT.items():
            if unit.startswith(match["unit"]):
                moment = now - float(match["count"] or 1) * days * DAY
                return moment, moment
    return (now, now) if words == "now" else None


def parse_days(words: str, now: datetime) -> Period | None:
    """Return the day, month or year that the words name, or None. Without a year, it is the latest such."""
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    ages = {"today": 0, "yesterday": 1}
    for number, weekday in enumerate(WEEKDAYS):
        ages[weekday] = ages[weekday[:3]] = (today.weekday() - number) % 7
        ages[f"last {weekday}"] = ages[weekday] or 7
    if words in ages:
        return today - ages[words] * DAY, today - (ages[words] - 1) * DAY
    if year := parse_with(words, ("%Y",)):
        return year, year.replace(year=year.year + 1)
    for text in (words, f"{words} {now.year}", f"{words} {now.year - 1}"):
        if (month := parse_with(text, MONTH_FORMATS)) and (text == words or month <= now):
            return month, (month + 31 * DAY).replace(day=1)
        if (day := parse_with(text, DAY_FORMATS)) and (text == words or day <= now):
            return day, day + DAY
    return None


def parse_time(words: str, now: datetime) -> Period | None:
    """Return the minute or second that `yesterday 09:30` names, or None. A time alone is today's."""
    match = TIME.search(words)
    if not (match and (day := parse_days(words[: match.start()] or "today", now))):
        return None
    moment = day[0].replace(hour=int(match[1]), minute=int(match[2]), second=int(match[3] or 0))
    return moment, moment + timedelta(seconds=1 if match[3] else 60)


def parse_with(text: str, formats: tuple[str, ...]) -> datetime | None:
    """Return the date that the first fitting of these `strptime` formats reads, or None if none fits."""
    for date_format in formats:
        try:
            return datetime.strptime(text, date_format)
        except ValueError:
            continue
    return None
