"""The header, payment formats and exchange rates of IBM's AMLworld data sets (Altman et al., NeurIPS 2023)."""

HEADER = (
    "Timestamp",
    "From Bank",
    "Account",
    "To Bank",
    "Account",
    "Amount Received",
    "Receiving Currency",
    "Amount Paid",
    "Payment Currency",
    "Payment Format",
    "Is Laundering",
)
PAYMENT_FORMATS = ("Cheque", "Credit Card", "ACH", "Cash", "Reinvestment", "Wire", "Bitcoin")
USD_PER_UNIT = {
    "US Dollar": 1.0,
    "Euro": 1.172,
    "Swiss Franc": 1.093,
    "Yuan": 0.1493,
    "Shekel": 0.2961,
    "Rupee": 0.01362,
    "UK Pound": 1.292,
    "Yen": 0.009488,
    "Ruble": 0.01285,
    "Bitcoin": 11874.0,
    "Canadian Dollar": 0.758,
    "Australian Dollar": 0.7078,
    "Mexican Peso": 0.0473,
    "Saudi Riyal": 0.2666,
    "Brazil Real": 0.1771,
}
# The ISO 4217 code of each currency, in the order of USD_PER_UNIT. BTC is conventional, and not in the standard.
CURRENCY_CODES = (
    "USD",
    "EUR",
    "CHF",
    "CNY",
    "ILS",
    "INR",
    "GBP",
    "JPY",
    "RUB",
    "BTC",
    "CAD",
    "AUD",
    "MXN",
    "SAR",
    "BRL",
)
