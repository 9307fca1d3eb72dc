name: routed
hidden: [32]
