# Prometheus's rules for ipoibd. The thresholds are places to start: a lost QP is routine, and a steady loss of them is not.
groups:
  - name: ipoibd
    rules:
      - alert: IpoibdGone
        expr: max_over_time(ipoibd_build_info[1h]) and on (job, instance) up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'The daemon on {{ $labels.instance }} does not answer.'
      - alert: IpoibdNoCarrier
        expr: ipoibd_carrier == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.interface }} on {{ $labels.instance }} has no carrier. `ipoibd status` says why.'
      - alert: IpoibdNameUnresolved
        expr: ipoibd_unresolved_peers > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.interface }} on {{ $labels.instance }} lists a peer whose name does not resolve.'
      - alert: IpoibdLosesConnections
        expr: rate(ipoibd_qp_failures_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.interface }} on {{ $labels.instance }} keeps losing QPs: {{ $labels.reason }}.'
      - alert: IpoibdLosesPackets
        expr: rate(ipoibd_drops_total{reason=~"expired|connection_lost|queue_full|peer_limit|guest_limit"}[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.interface }} on {{ $labels.instance }} keeps dropping packets: {{ $labels.reason }}.'
      - alert: IpoibdBadPeer
        expr: count by (peer) (sum by (peer, instance) (rate(ipoibd_peer_qp_failures_total[5m])) > 0.02) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} hosts keep losing QPs toward {{ $labels.peer }}, so look there.'
      - alert: IpoibdShortOfReceiveMemory
        expr: ipoibd_srq_uncovered_bytes > 0 and on (instance) rate(ipoibd_port_rnr_naks_sent_total[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.interface }} on {{ $labels.instance }} turns senders away for want of receive buffers.'
      - alert: IpoibdSubnetAdministratorSilent
        expr: ipoibd_sa_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'The subnet administrator does not answer {{ $labels.device }} on {{ $labels.instance }}.'
