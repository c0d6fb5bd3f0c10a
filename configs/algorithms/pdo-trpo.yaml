extends: [base/trust-region, base/primal-dual]
