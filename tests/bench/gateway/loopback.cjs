// Makes a Node program that names only a port listen on 127.0.0.1. supergateway has no flag for it.
const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) {
  return listen.call(this, port, "127.0.0.1", ...rest);
};
