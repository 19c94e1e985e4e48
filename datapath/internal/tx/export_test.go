package tx

var OffloadedBy = offloadedBy
