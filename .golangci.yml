version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - exhaustive
    - gocritic
    - intrange
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      # The layers of docs/internals/architecture.md. A rule denies all of the module but what it allows.
      rules:
        shipped:
          files: ["$all", "!**/test/**", "!$test"]
          list-mode: lax
          deny:
            - { pkg: github.com/ipoibd/ipoibd/test/, desc: nothing that ships imports the tests }
        base:
          files: ["**/internal/base/**", "!$test"]
          list-mode: lax
          deny:
            - { pkg: github.com/ipoibd/ipoibd/, desc: imports point down }
        wire:
          files: ["**/internal/wire/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ipoibd/ipoibd/internal/base/
            - github.com/ipoibd/ipoibd/internal/wire/
            - github.com/ipoibd/ipoibd/verbs$
            - github.com/ipoibd/ipoibd/arp$
            - github.com/ipoibd/ipoibd/fabric/mad$
          deny:
            - { pkg: github.com/ipoibd/ipoibd/, desc: imports point down }
        sys:
          files: ["**/internal/sys/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ipoibd/ipoibd/internal/base/
            - github.com/ipoibd/ipoibd/internal/wire/
            - github.com/ipoibd/ipoibd/internal/sys/
            - github.com/ipoibd/ipoibd/verbs$
          deny:
            - { pkg: github.com/ipoibd/ipoibd/, desc: imports point down }
        providers:
          files: ["**/verbs/**", "**/fabric/**", "**/arp/**", "**/srq/**", "**/tuntap/**", "!**/test/**", "!$test"]
          list-mode: lax
          deny:
            - { pkg: github.com/ipoibd/ipoibd/datapath, desc: imports point down }
            - { pkg: github.com/ipoibd/ipoibd/internal/app/, desc: imports point down }
            - { pkg: github.com/ipoibd/ipoibd/bench, desc: imports point down }
        datapath:
          files: ["**/datapath/**", "!$test"]
          list-mode: lax
          deny:
            - { pkg: github.com/ipoibd/ipoibd/internal/app/, desc: imports point down }
            - { pkg: github.com/ipoibd/ipoibd/bench, desc: imports point down }
            - { pkg: github.com/ipoibd/ipoibd/verbs/soft, desc: the datapath names no provider }
            - { pkg: github.com/ipoibd/ipoibd/verbs/ibv, desc: the datapath names no provider }
        packet-path:
          files: ["**/datapath/internal/worker/**", "**/datapath/internal/tx/**", "**/datapath/internal/ud/**", "**/datapath/internal/loop/**", "**/datapath/internal/bridge/**", "!$test"]
          list-mode: lax
          deny:
            - { pkg: github.com/ipoibd/ipoibd/datapath/internal/conn, desc: workers do not see the control loop's state }
            - { pkg: github.com/ipoibd/ipoibd/datapath/internal/neigh, desc: workers do not see the control loop's state }
            - { pkg: github.com/ipoibd/ipoibd/datapath/internal/subnet, desc: workers do not see the control loop's state }
    exhaustive:
      default-signifies-exhaustive: true
    nolintlint:
      require-explanation: true
      require-specific: true
formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/ipoibd/ipoibd
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
