model Heater "A stirred tank of water, heated through a slow element, from which a varying flow is drawn"
  type Temperature = Real(unit = "K", min = 0, nominal = 300);

  parameter Real mass(unit = "kg", min = 1) = 20 "Water in the tank";
  parameter Temperature setpoint = 323 "Wanted outlet temperature";
  parameter Temperature inlet = 288 "Temperature of the fresh water";
  parameter Real phase(unit = "rad") = 0 "Where the cycle of demand begins";

  input Real power(unit = "W", min = 0, max = 40000, start = 0) "Electric power";
  output Temperature outlet "Temperature of the water";
  output Real flow_rate(unit = "kg/s") "Water drawn";
  output Real error(unit = "K") "Setpoint less the outlet temperature";
  Real heat(unit = "W") "Heat from the element to the water";
protected
  constant Real c(unit = "J/(kg.K)") = 4186;
initial equation
  outlet = 318;
  heat = 0;
equation
  flow_rate = 0.11 + 0.07 * tanh(4 * sin(time / 60 + phase));
  30 * der(heat) = power - heat;
  mass * c * der(outlet) = heat - flow_rate * c * (outlet - inlet);
  error = setpoint - outlet;
end Heater;
