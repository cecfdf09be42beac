"""Conventional column names, as patterns over the output of `normalize_variable_name`."""

import re
from collections.abc import Collection, Iterable
from itertools import chain, product

# Joins the names of several columns into one variable, and their values into one level.
COLUMN_SEPARATOR = "+"
_ID_SUFFIX = r"(_?(id|name|code|label|key|no|nr|num|number))?"

# The names of each default variable, in order of preference.
_SITES = (
    r"site",
    rf"((study|scan|scanning|imaging|mri|acquisition|recruitment)_?)?"
    rf"(site|center|centre){_ID_SUFFIX}",
    rf"site_id_l|abcd_site|(uk_biobank_)?assessment_cent(er|re)|(institution|hospital){_ID_SUFFIX}",
    rf"(mri_?)?scanner(_?(model|type|site|serial|manufacturer|vendor))?{_ID_SUFFIX}",
    r"(mri_info_)?device_?serial_?number",
    r"pipeline",  # maps of different derivatives differ as those of different scanners do
)
_FAMILIES = (
    r"(rel_)?(family|fam)_?(id|code|no|nr|num|number)|fid",
    rf"(family|fam|pedigree|sibship|household){_ID_SUFFIX}",
    r"(twin|sib|sibling)_?pair(_?(id|no|nr|num|number))?|(twin|pair|mother|father)_?id",
)
_AGES = (
    r"age_?(at_?)?(scan|mri|visit|session)(_?(years|yrs|months|days))?|(scan|mri|interview)_?age",
    r"age",
    r"age_?(in_?)?\(?(y|yr|yrs|years?|mo|mos|months?|weeks?|days?)\)?",
    r"(patient|participant|subject|pt|baseline|chronological)_?age|age_(at_)?(bl|baseline)",
)
_SEXES = (
    r"sex",
    r"((patient|participant|subject|pt|biological|birth|demo)_?)?sex(_at_birth|_v2)?|m/f",
    r"((patient|participant|subject|pt)_?)?gender|(is_)?(fe)?male",
)
_PATTERNS = {"site": _SITES, "family": _FAMILIES, "age": _AGES, "sex": _SEXES}
_DEFAULT_VARIABLE = re.compile("|".join(chain(*_PATTERNS.values())))
_COVARIATE = re.compile(
    r"(age|sex|gender|dx|diagnosis|group|site|scanner|hand|handedness|education|iq|ses|family|id)"
    r"(_.*|\d*)|.*_id|rid|eid|iid|visit|wave|timepoint|tp|time|years"
    # Clinical scores, body measures and scan quality
    r"|(mmse|moca|cdr|cdrsb|adas|faq|ravlt|ados|adir?|srs|panss|bdi|hamd|hdrs|madrs|updrs|edss|apoe"
    r"|[fvp]s?iq|educ|pteducat|bmi|height|duration|onset|field_?strength|mean_?fd|fd_?mean)"
    r"(_.*|\d*)|(.*_)?score|(body_)?weight(_kg)?"
)
# What pandas, R and spreadsheets call the row index that they export.
INDEX_NAME = re.compile(
    r"unnamed:?_?\d+([._]\w+)?|level_\d+|\.\.\.\d+|x(\.\d)?|#|n[or]\.?|obs"
    r"|(index|idx|row)(_?([xy]|\d+|no|num|number|names?|index))?"
)
# Over names without punctuation. The suffixes are those that merging two tables adds.
_GLOBAL_MEASURE = re.compile(
    r"(lh|rh|l|r|left|right)?("
    # Head size
    r"e?tiv|e?icv|s?btiv|tbv|n?wbv|asf|((estimated|segmented)?total)?intracranial(vol(ume)?)?"
    # FreeSurfer's aseg and wmparc tables
    r"|brainseg(vol|notvent)\w*|supratentorial\w*|maskvol\w*|(total|subcort)gr[ae]y(vol)?"
    r"|cortexvol|(cerebral|cortical)whitemattervol|surfaceholes|euler(number)?|ventriclechoroidvol"
    # FreeSurfer's aparc tables, and ENIGMA
    r"|(meanthickness|whitesurfarea|pialsurfarea|numvert)\w*|thickness|surfarea"
    # Totals of CAT12 and other tools
    r"|(total|global|mean|average|whole)(brain|gm|wm|csf|cortical|surface)*"
    r"(vol|volume|thickness|area)?"
    r"|vol(tiv|(abs|rel)(cgw|csf|gm|wm|wmh))\d?|iqr|ncr|icr|tsa"
    r")(mm3|ml|cm3|[xy1])?"
)
_TISSUE_TOTALS = frozenset({"gm", "wm", "csf", "wmh"})


def match_column(name: str, variable: str) -> bool:
    """Return whether `name` is a conventional name of a default variable.

    Parameters
    ----------
    name
        The result of `normalize_variable_name`.
    variable
        "site", "family", "age" or "sex".
    """
    return bool(re.fullmatch("|".join(_PATTERNS[variable]), name))


def find_columns(names: Iterable[str], variable: str) -> list[str]:
    """Return the conventional `names` of `variable`, by preference and then alphabetically.

    Parameters
    ----------
    names
        Normalized column names.
    variable
        "site", "family", "age" or "sex".
    """
    pairs = product(_PATTERNS[variable], sorted(names))
    return list(dict.fromkeys(name for pattern, name in pairs if re.fullmatch(pattern, name)))


def is_default_variable(name: str) -> bool:
    """Return whether the column is read without being named: a site, family, age or sex.

    Parameters
    ----------
    name
        The result of `normalize_variable_name`.
    """
    return bool(_DEFAULT_VARIABLE.fullmatch(name))


def is_covariate(name: str) -> bool:
    """Return whether `name` is that of a covariate, a clinical score or an id.

    Parameters
    ----------
    name
        A normalized column name. Such a column of a table of measures is never a measure.
    """
    return is_default_variable(name) or bool(_COVARIATE.fullmatch(name))


def find_global_columns(names: Collection[str]) -> set[str]:
    """Return those of a table's `names` that describe the entire brain or head, such as eTIV.

    Parameters
    ----------
    names
        All normalized column names of one table, since `csf` depends on the other columns.
    """
    matches = {name for name in names if _GLOBAL_MEASURE.fullmatch(re.sub(r"[\W_]", "", name))}
    # Without GM and WM beside it, CSF is one of FreeSurfer's structures.
    if {"gm", "wm"} <= set(names):
        matches |= _TISSUE_TOTALS & set(names)
    return matches


def split_variable(name: str, known: Collection[str]) -> list[str]:
    """Return the columns of a site or family such as `site+scanner`, unless `name` is `known`.

    Parameters
    ----------
    known
        The dataset's variable names, one of which may itself contain COLUMN_SEPARATOR.
    """
    return [name] if name in known else name.split(COLUMN_SEPARATOR)
