name: branches
hidden: [32, 32]
