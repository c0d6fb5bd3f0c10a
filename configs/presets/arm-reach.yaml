recovery: pdo-td3
algo: pdo-td3
minutes: 5
settings: {gamma: 0.95, cpo: {aim: 0.6}}
