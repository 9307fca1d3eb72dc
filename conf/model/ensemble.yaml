name: ensemble
hidden: [50]
