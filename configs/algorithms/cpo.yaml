extends: [base/trust-region]
