# Each case has one fault, and requires that its alert alone fires.
rule_files: [../../../../packaging/monitoring/alerts.yml]
tests:
  - name: a daemon has stopped
    interval: 1m
    input_series:
      - {series: 'ipoibd_build_info{job="j",instance="a"}', values: '1x10 stale'}
      - {series: 'up{job="j",instance="a"}', values: '1x10 0x20'}
      - {series: 'up{job="other",instance="b"}', values: '0x30'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IpoibdGone"}', value: 1}]
  - name: a cable is out
    interval: 1m
    input_series:
      - {series: 'ipoibd_carrier{instance="a",interface="ibcm0"}', values: '1x20 0x10'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IpoibdNoCarrier"}', value: 1}]
  - name: a name is misspelt
    interval: 1m
    input_series:
      - {series: 'ipoibd_unresolved_peers{instance="a",interface="ibcm0"}', values: '1x30'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IpoibdNameUnresolved"}', value: 1}]
  - name: QPs keep failing
    interval: 1m
    input_series:
      - {series: 'ipoibd_qp_failures_total{instance="a",interface="ibcm0",reason="retry_exceeded"}', values: '0+12x30'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IpoibdLosesConnections"}', value: 1}]
  - name: a queue overflows
    interval: 1m
    input_series:
      - {series: 'ipoibd_drops_total{instance="a",interface="ibcm0",reason="queue_full"}', values: '0+120x30'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IpoibdLosesPackets"}', value: 1}]
  - name: two hosts fail toward one
    interval: 1m
    input_series:
      - {series: 'ipoibd_peer_qp_failures_total{instance="a",peer="c"}', values: '0+3x30'}
      - {series: 'ipoibd_peer_qp_failures_total{instance="b",peer="c"}', values: '0+3x30'}
      - {series: 'ipoibd_peer_qp_failures_total{instance="c",peer="a"}', values: '0+3x30'}
      - {series: 'ipoibd_peer_qp_failures_total{instance="c",peer="b"}', values: '0+3x30'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IpoibdBadPeer"}', value: 1}]
  - name: buffers are short
    interval: 1m
    input_series:
      - {series: 'ipoibd_srq_uncovered_bytes{instance="a",interface="ibcm0"}', values: '65536x30'}
      - {series: 'ipoibd_port_rnr_naks_sent_total{instance="a"}', values: '0+120x30'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IpoibdShortOfReceiveMemory"}', value: 1}]
  - name: the subnet manager has stopped
    interval: 1m
    input_series:
      - {series: 'ipoibd_sa_up{instance="a"}', values: '1x20 0x10'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IpoibdSubnetAdministratorSilent"}', value: 1}]
  - name: routine trouble pages nobody
    interval: 1m
    input_series:
      - {series: 'ipoibd_build_info{job="j",instance="a"}', values: '1x30'}
      - {series: 'up{job="j",instance="a"}', values: '1x24 0 1x5'}
      - {series: 'ipoibd_carrier{instance="a",interface="ibcm0"}', values: '1x24 0 1x5'}
      - {series: 'ipoibd_qp_failures_total{instance="a",interface="ibcm0",reason="retry_exceeded"}', values: '0+1x30'}
      - {series: 'ipoibd_drops_total{instance="a",interface="ibcm0",reason="unsupported_protocol"}', values: '0+600x30'}
      - {series: 'ipoibd_srq_uncovered_bytes{instance="a",interface="ibcm0"}', values: '65536x30'}
      - {series: 'ipoibd_port_rnr_naks_sent_total{instance="a"}', values: '7x30'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []
