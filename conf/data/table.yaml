name: table
path: null
target: null
route_by: null
test_path: null
