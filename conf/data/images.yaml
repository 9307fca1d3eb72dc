name: images
path: null
test_path: null
