"""Fixed, public exchange rates, which put amounts in different currencies on one scale.

The rates are approximate values for late 2020, the period of AMLworld's rates. The model reads the logarithm of an
amount, so an error of 30% moves it by 0.26 on a scale whose knots are at least 1 apart. Stored models depend on the
rates, so an existing entry must not change.
"""

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.amlworld import CURRENCY_CODES, USD_PER_UNIT
from dpxfin.datasets.readers.batches import Batch
from dpxfin.datasets.readers.cells import DATABASE_NULL_MARKERS, map_distinct

# Units per US dollar, by ISO 4217 code. A later code has the rate that its redenomination implies, or its first rate.
_UNITS_PER_USD = """
AED 3.67  AFN 77    ALL 105   AMD 490   ANG 1.79  AOA 630   ARS 75    AWG 1.79  AZN 1.7   BAM 1.67  BBD 2     BDT 85
BGN 1.67  BHD 0.376 BIF 1900  BMD 1     BND 1.37  BOB 6.9   BSD 1     BTN 73    BWP 11.5  BYN 2.6   BZD 2     CDF 2000
CLP 780   CNH 6.7   COP 3800  CRC 600   CUP 24    CVE 94    CZK 23    DJF 178   DKK 6.35  DOP 58    DZD 129   EGP 15.7
ERN 15    ETB 37    FJD 2.1   FKP 0.77  GEL 3.2   GHS 5.8   GIP 0.77  GMD 52    GNF 9800  GTQ 7.8   GYD 209   HKD 7.75
HNL 24.5  HRK 6.4   HTG 70    HUF 305   IDR 14700 IQD 1190  IRR 42000 ISK 138   JMD 145   JOD 0.709 KES 108   KGS 80
KHR 4100  KMF 420   KPW 900   KRW 1170  KWD 0.306 KYD 0.83  KZT 425   LAK 9200  LBP 1500  LKR 185   LRD 195   LSL 16.6
LYD 1.37  MAD 9.2   MDL 17    MGA 3900  MKD 52    MMK 1300  MNT 2850  MOP 8     MRU 37    MUR 40    MVR 15.4  MWK 750
MYR 4.15  MZN 72    NAD 16.6  NGN 380   NIO 35    NOK 9.2   NPR 118   NZD 1.5   OMR 0.385 PAB 1     PEN 3.6   PGK 3.5
PHP 48.5  PKR 165   PLN 3.8   PYG 7000  QAR 3.64  RON 4.15  RSD 100   RWF 970   SBD 8.1   SCR 18    SDG 55    SEK 8.9
SGD 1.37  SHP 0.77  SLE 9.9   SLL 9900  SOS 580   SRD 14    SSP 170   STN 21    SVC 8.75  SYP 1250  SZL 16.6  THB 31
TJS 10.3  TMT 3.5   TND 2.75  TOP 2.3   TRY 7.6   TTD 6.8   TWD 29    TZS 2320  UAH 28    UGX 3700  UYU 42.5  UZS 10300
VED 0.4   VES 0.4   VND 23200 VUV 113   WST 2.6   XAF 560   XCD 2.7   XCG 1.79  XDR 0.71  XOF 560   XPF 102   YER 250
ZAR 16.6  ZMW 20    ZWG 13.6  ZWL 81
""".split()  # noqa: SIM905 (a table is easier to read than 296 list items)

USD_RATES = {
    **{code: 1 / float(units) for code, units in zip(_UNITS_PER_USD[::2], _UNITS_PER_USD[1::2], strict=True)},
    **dict(zip(CURRENCY_CODES, USD_PER_UNIT.values(), strict=True)),
    **USD_PER_UNIT,
    "XBT": USD_PER_UNIT["Bitcoin"],
}
_RATES_BY_KEY = {name.lower(): rate for name, rate in USD_RATES.items()} | dict.fromkeys(
    ("", "xxx", *DATABASE_NULL_MARKERS), np.nan
)
_INDICES = {key: index for index, key in enumerate(_RATES_BY_KEY)}
_RATES = np.array(list(_RATES_BY_KEY.values()))


def read_usd_rates(batch: Batch, column: int) -> NDArray[np.float64]:
    """Parse a column of ISO 4217 codes, or of AMLworld's currency names, in any letter case.

    Args:
        batch: The rows.
        column: The column index.

    Returns:
        US dollars per unit of each row's currency, with NaN for a missing cell or the code XXX.

    Raises:
        DataError: A currency has no rate.
    """
    indices = map_distinct(batch.cells[column], lambda key: _INDICES.get(key, -1))
    error_message = (
        "is not a known ISO 4217 currency code. Map it to one with `values` under [data], or to XXX, which makes "
        "the amount missing."
    )
    batch.require(column, indices >= 0, error_message)
    return _RATES[indices]
