apiVersion: 1
providers:
  - name: orchestrator
    type: file
    options:
      path: $ORCHESTRATOR_DASHBOARDS/dashboards
