# `make package` sets the variables, and leaves what it built in $STAGE.
name: ipoibd
arch: ${ARCH}
version: ${VERSION}
section: net
maintainer: The ipoibd maintainers <maintainers@ipoibd.invalid>
homepage: https://github.com/ipoibd/ipoibd
description: |
  IP over InfiniBand in connected mode
  A daemon that gives a host an interface of MTU 65520 and carries it over RC queue
  pairs, on RDMA cards or on its own RoCEv2 engine (RFC 4391, RFC 4755).
umask: 0o022
contents:
  - {src: "${STAGE}/${ARCH}/ipoibd", expand: true, dst: /usr/bin/ipoibd, file_info: {mode: 0o755}}
  - {src: "${STAGE}/ipoibd.8.gz", expand: true, dst: /usr/share/man/man8/ipoibd.8.gz, file_info: {mode: 0o644}}
  - {dst: /etc/ipoibd, type: dir}
  - {src: packaging/ipoibd.toml, dst: /etc/ipoibd/ipoibd.toml, type: config|noreplace, file_info: {mode: 0o644}}
  - {src: packaging/ipoibd.service, dst: /usr/lib/systemd/system/ipoibd.service, file_info: {mode: 0o644}}
  - {src: packaging/ipoibd.sysusers, dst: /usr/lib/sysusers.d/ipoibd.conf, file_info: {mode: 0o644}}
  - {src: packaging/ipoibd.rules, dst: /usr/lib/udev/rules.d/60-ipoibd.rules, file_info: {mode: 0o644}}
  - {src: packaging/completion/ipoibd.bash, dst: /usr/share/bash-completion/completions/ipoibd}
  - {src: packaging/completion/ipoibd.fish, dst: /usr/share/fish/vendor_completions.d/ipoibd.fish}
  - {src: packaging/completion/ipoibd.zsh, dst: /usr/share/zsh/vendor-completions/_ipoibd, packager: deb}
  - {src: packaging/completion/ipoibd.zsh, dst: /usr/share/zsh/site-functions/_ipoibd, packager: rpm}
  - {src: packaging/monitoring, dst: /usr/share/ipoibd/monitoring, type: tree}
  - {src: docs, dst: /usr/share/doc/ipoibd, type: tree}
scripts:
  postinstall: packaging/scripts/installed
  preremove: packaging/scripts/removing
overrides:
  deb:
    depends: [libc6]
    recommends: [libibverbs1, ibverbs-providers, libibumad3]
  rpm:
    depends: [glibc]
    recommends: [libibverbs, libibumad]
